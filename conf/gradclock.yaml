# Every setting, with its default. Override any on the command line: gradclock run seconds=2
defaults:
  - _self_
  - size: default
  - study: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# The axes. Each is a name or a list; null leaves it to the study, or else to the default shown.
workload: null    # a file of conf/workload/, or path.py:factory, or package.module:factory
quantity: null    # gradient
method: null      # every method that needs no compiler; `all` adds the compiled ones
device: null      # cpu; `all` is every device present
batch_size: null  # the factory's default; `max` is the largest that fits in `memory`
layout: null      # as_built
precision: null   # as_built
threads: null     # the cores that this process may use
ranks: null       # for a script: start so many, as torchrun does
args: {}          # for the factory: +args.NAME=VALUE
argv: []          # for a script: what follows --

seconds: ${size.seconds}  # a case's sampling time, over all its workers
workers: 6                # fresh processes; at least 5
timeout: 120              # seconds for one call
compile_timeout: 900      # seconds for a call that compiles
seed: 0
phases: false             # also time forward and backward apart, and count element-wise reads
max_slowdown: 5%          # for `compare`
max_memory: null          # for `compare`: how much the peak may grow, as in 10%
memory: null              # a limit, as in 8GB; by default what the device has free
rev: null                 # for `compare`: a git revision, or two
debug: false              # run in this process, for pdb, and time nothing
budget: 300               # seconds for `tune`, and for `compare` on scripts

out: null       # Hydra's dated folder
name: null      # the MLflow experiment: the study's name, or the workload's
tracking: true  # `off` leaves MLflow out
report: true    # whether to write report.html

hydra:
  output_subdir: null
  # With microseconds, as two commands may start in the same second.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  job:
    name: gradclock
    chdir: false
