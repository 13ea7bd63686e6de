size: default  # a file of conf/size/
studies: [per_sample, batching, autograd_overhead, input_gradient, phases, layout, second_order]

# For `dvc exp run -S batch_size=64`. A value overrides every study's, and may be a list.
workload: null
quantity: null
method: null
device: null
batch_size: null
layout: null
precision: null
threads: null
ranks: null
args: {}
max_norm: null
seconds: null
workers: null
seed: null
