size: default  # a file of conf/size/
studies: [per_sample, batching, autograd_overhead, input_gradient, phases, layout, second_order]
