target: gradclock.sweeps.models.convolutional:cnn
