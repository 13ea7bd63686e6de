target: gradclock.workloads.models.linear:linear
quantity: input_gradient
