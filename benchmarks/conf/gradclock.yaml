tracking: false
report: false
