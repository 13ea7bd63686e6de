for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const heading = button.parentElement, body = heading.closest("table").tBodies[0];
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.children) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const rows = [...body.rows].sort((first, second) => {
      const [a, b] = [first, second].map(row => row.cells[heading.cellIndex]);
      if (!heading.classList.contains("number")) return sign * a.textContent.localeCompare(b.textContent);
      if (!a.dataset.order || !b.dataset.order) return !a.dataset.order - !b.dataset.order;
      return sign * (a.dataset.order - b.dataset.order);
    });
    for (const row of rows) body.append(row);
  });
}
