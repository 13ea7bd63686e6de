target: yardsticks.py:jax_vmap
quantities: [per_sample]
requires: jax
