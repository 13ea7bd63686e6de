target: products.py:curvlinops
quantities: [hvp]
requires: curvlinops
