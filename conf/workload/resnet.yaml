target: gradclock.workloads.models.convolutional:resnet
