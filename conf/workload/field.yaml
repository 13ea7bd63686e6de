target: gradclock.sweeps.models.fields:field
quantity: jacobian
