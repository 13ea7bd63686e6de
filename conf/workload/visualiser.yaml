target: gradclock.workloads.models.convolutional:visualiser
quantity: input_gradient
