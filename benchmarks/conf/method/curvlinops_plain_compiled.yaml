base: curvlinops
options: {plain_norms: true}
compile: true
