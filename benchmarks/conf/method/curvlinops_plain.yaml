base: curvlinops
options: {plain_norms: true}
