format: 1
preset: siam-mnist
size:
- 16
- 16
batch_size: 2
accumulate: 1
epochs: 200
steps: 6
optimizer: adam
lr: 0.03
final_lr: 1.0e-06
schedule: constant
weight_decay: 0.0
augment: false
precision: auto
deterministic: false
seed: 0
val_every: 2
model:
  channels: 1
  in_frames: 2
  out_frames: 2
  width: 2
  translator_width: 2
  halvings: 2
  expansion: 4
  blocks: 1
  mixers:
  - spatial
  - spatiotemporal
  - temporal
  parallel: false
data:
  value_range: null
  axes: null
  array_key: null
  standardise: false
  scale: null
  split: auto
  split_seed: 0
  lists: null
  cache: null
source:
  path: /data/stripes.npy
  fingerprint: 1a516c7c42449f95
