target: gradclock.sweeps.models.convolutional:visualiser
quantity: input_gradient
