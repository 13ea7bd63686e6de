base: curvlinops
compile: true
