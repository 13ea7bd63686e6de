target: gradclock.sweeps.models.linear:linear
quantity: input_gradient
