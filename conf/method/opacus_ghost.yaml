target: gradclock.methods.peers:opacus_ghost
quantities: [clipped_sum]
order: 59
requires: opacus
