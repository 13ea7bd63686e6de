seconds: 2
tracking: false
