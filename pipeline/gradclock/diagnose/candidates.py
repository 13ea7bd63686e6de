"""The changes worth trying on a loop, the likeliest first, each with its lines to paste."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils.data import DataLoader

from gradclock import host
from gradclock.core.cases import Edit
from gradclock.core.charges import Site
from gradclock.core.findings import Candidate
from gradclock.diagnose.later import Later
from gradclock.diagnose.live import LiveObserver
from gradclock.diagnose.observe import CROWDED
from gradclock.diagnose.parts import loader_trials
from gradclock.workloads.edits import is_torchs_own
from gradclock.workloads.frames import shown
from gradclock.workloads.roots import path_to, variable_of
from gradclock.workloads.step_fixes import length_of

_LEAST_SHARE = 0.05  # of a phase, for a change to it to matter
_LOADER_CODE = {
    "whole_batches": "{0} = DataLoader({0}.dataset, batch_size=None, sampler={0}.batch_sampler)",
    "preloaded": (
        "items = default_collate([{0}.dataset[i] for i in range(len({0}.dataset))])\n"
        "{0} = DataLoader(TensorDataset(*items), batch_size=None, sampler={0}.batch_sampler)"
    ),
}
_BATCHING = "batch_size", "drop_last", "sampler", "batch_sampler"  # a new loader has others
_AT_THE_START = "at the start"


@dataclass
class Names:
    """The loop's models by their numbers, and what its code calls them."""

    first: str  # the first one's, if its code has none
    roots: list[tuple[nn.Module, str]] = field(default_factory=list)

    def note(self, number: int, root: nn.Module) -> None:
        unknown = self.first * (not number) or f"YOUR_{type(root).__name__.upper()}"
        self.roots.append((root, variable_of(root) or unknown))


class Candidates:
    """`later` is None for a factory, whose every step is like the first."""

    def __init__(
        self, observer: LiveObserver, names: Names, suspected: set[str], later: Later | None
    ) -> None:
        self.later = later
        self.observer, self.seen, self.suspected = observer, observer.evidence, suspected
        self.roots, self.device = list(enumerate(names.roots)), observer.steps.device

    def _place(self, how: str, site: Site) -> str:
        return f"{how} {shown(site.file)}:{site.line}"

    def _after(self, *made: object) -> str:
        sites = [self.observer.makers.site(each, self.observer.default) for each in made]
        return self._place("after the statement at", max(sites))

    def _share(self, phase: str) -> float:
        return self.seen.share(lambda spot: spot.phase == phase, wall=True)

    def _for_roots(self, name: str, edit: Edit, code: str, roots: list) -> Iterator[Candidate]:
        if roots:
            lines = "\n".join(code.format(variable) for _, (_, variable) in roots)
            where = self._after(*(root for _, (root, _) in roots))
            yield Candidate(name, (*edit, *(str(number) for number, _ in roots)), where, lines)

    def _anomaly_mode(self) -> Iterator[Candidate]:
        if self.seen.anomaly_mode:
            line = self.observer.anomaly_line
            where = self._place("in place of", Site(*line, "")) if line else _AT_THE_START
            code = "torch.autograd.set_detect_anomaly(False)"
            yield Candidate("no_anomaly_mode", ("no_anomaly_mode",), where, code)

    def _frozen_parts(self, module: nn.Module, name: str) -> Iterator[str]:
        unread = self.observer.unread
        trainable = [id(p) in unread for p in module.parameters() if p.requires_grad]
        if trainable and all(trainable):
            yield name
        elif any(trainable):
            own = module.named_parameters(recurse=False)
            yield from (path_to(name, key) for key, p in own if id(p) in unread)
            for key, child in module.named_children():
                yield from self._frozen_parts(child, path_to(name, key))

    def _freeze(self) -> Iterator[Candidate]:
        weights = {
            f"{number}:{name}": root
            for number, (root, _) in self.roots
            for name, weight in root.named_parameters()
            if id(weight) in self.observer.unread
        }
        if weights:
            parts = (part for _, named in self.roots for part in self._frozen_parts(*named))
            code = "\n".join(f"{part}.requires_grad_(False)" for part in parts)
            doubt = self.later.may_train(self.observer.unread) if self.later else ""
            condition = doubt and f"nothing trains those weights later, and {doubt}"
            where = self._after(*weights.values())
            yield Candidate("freeze", ("freeze", *weights), where, code, condition=condition)

    def _loader_condition(self, name: str, loader: DataLoader) -> str:
        is_copied = name != "whole_batches"  # into tensors, or into workers that stay
        if self.later and is_copied and (doubt := self.later.may_change(loader.dataset)):
            return f"the dataset's items never change, and {doubt}"
        is_replaced = name in _LOADER_CODE
        if self.later and is_replaced and (doubt := self.later.may_read(_BATCHING, of=loader)):
            return f"nothing reads the loader's batch_size or samplers, and {doubt}"
        return ""

    def _loader(self) -> Iterator[Candidate]:
        loader = self.observer.loader
        if not isinstance(loader, DataLoader) or self._share("data") < _LEAST_SHARE:
            return
        site = self.observer.makers.site(loader, self.observer.default)
        for trial in loader_trials(loader, max(2, host.usable_cores() // 2), every=True):
            name, *given = trial.fix
            where = self._after(loader)
            if name == "with_workers":
                where = self._place("among the DataLoader's arguments at", site)
                code = f"num_workers={given[0]}, persistent_workers=True"
            elif name == "preloaded" and not isinstance(loader.dataset[0], tuple | list):
                code = f"# {trial.advice}"
            else:
                code = _LOADER_CODE[name].format(self.observer.loader_name or "YOUR_LOADER")
            edit = "loader", name, str(length_of(loader)), *given
            condition = self._loader_condition(name, loader)
            name = name.removeprefix("with_")
            yield Candidate(name, edit, where, code, rivals="loader", condition=condition)

    def _optimizer(self) -> Iterator[Candidate]:
        part, optimizers = self.seen.optimizer, self.observer.steps.optimizers
        for trial in part.trials if part and self._share("optimizer") >= _LEAST_SHARE else ():
            sites = (self.observer.makers.site(o, self.observer.default) for o in optimizers)
            places = " and ".join(dict.fromkeys(self._place("at", site) for site in sites))
            where, option = f"among the optimizer's arguments {places}", trial.fix[1]
            yield Candidate(option, trial.fix, where, f"{option}=True", rivals="optimizer")

    def _settings(self) -> Iterator[Candidate]:
        if "denormals" in self.suspected:
            code = "torch.set_flush_denormal(True)"
            yield Candidate("flush_denormals", ("flush_denormals",), _AT_THE_START, code)

        def has_images(root: nn.Module) -> bool:
            kinds = {p.dim() for p in root.parameters()}
            weights = [p for p in root.parameters() if p.dim() == 4]
            is_last = all(p.is_contiguous(memory_format=torch.channels_last) for p in weights)
            return 5 not in kinds and not is_last

        roots = [entry for entry in self.roots if has_images(entry[1][0])]
        code = "{}.to(memory_format=torch.channels_last)"
        yield from self._for_roots("channels_last", ("channels_last",), code, roots)
        now, cores = torch.get_num_threads(), host.usable_cores()
        is_moot = self.seen.on_gpu or CROWDED in self.observer.warnings  # fewer would win, for now
        for count in () if is_moot else sorted({cores, max(1, now // 2)} - {now}):
            code, edit = f"torch.set_num_threads({count})", ("threads", str(count))
            where = _AT_THE_START + ", in place of any other such line"
            yield Candidate(f"threads_{count}", edit, where, code, rivals="threads")

    def _compile(self) -> Iterator[Candidate]:
        """A lone layer has nothing to fuse."""
        roots = [entry for entry in self.roots if next(entry[1][0].children(), None) is not None]
        options = 'options={{"fallback_random": True}}'
        code = "{0}.compile(" + options + ")"
        if any(is_torchs_own(root) for _, (root, _) in roots):
            code = "{0}.forward = torch.compile({0}.forward, " + options + ")"
        yield from self._for_roots("compile", ("compiled",), code, roots * (not self.seen.compiled))

    def _precisions(self) -> Iterator[Candidate]:
        products = [op for op in self.seen.trace.ops if op.flops and op.inputs]
        if not any(op.inputs[0].dtype == "torch.float32" for op in products):
            return
        if self.device.has_tf32 and torch.get_float32_matmul_precision() == "highest":
            code = 'torch.set_float32_matmul_precision("high")'
            yield Candidate("tf32", ("tf32",), _AT_THE_START, code, keeps_result=False)
        kind = self.device.place.type
        code = f'{{0}}.forward = torch.autocast("{kind}", torch.bfloat16)({{0}}.forward)'
        code += "  # and call .float() on its output"
        for candidate in self._for_roots("bf16", ("bf16", kind), code, self.roots):
            yield candidate._replace(keeps_result=False)

    def __iter__(self) -> Iterator[Candidate]:
        for kind in (self._anomaly_mode, self._freeze, self._loader, self._optimizer):
            yield from kind()
        for kind in (self._settings, self._compile, self._precisions):
            yield from kind()
