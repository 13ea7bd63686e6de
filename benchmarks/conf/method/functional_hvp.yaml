target: products.py:functional_hvp
quantities: [hvp]
