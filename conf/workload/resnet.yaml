target: gradclock.sweeps.models.convolutional:resnet
