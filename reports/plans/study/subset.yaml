# TART's kind of recipe: no augmentation, until the images are memorised. scale.yaml has the rest.
dataset: cifar10
eval_eps: 8/255
val_size: 2000
attacks: fast
eval_size: 2000
seeds: 0,1,2
preset: mini
batch_size: 128
lr: 0.1
weight_decay: 0.0005
eps_warmup: 0
augment: false
validate_every: 5
methods:
  at: {seeds: "0,1,2,3,4"}
  at+sd: {method: at+sd, seeds: "0,1,2,3,4"}
  at+tart: {method: at+tart, tart_tangent: autoencoder, seeds: "0,1,2,3,4"}
  at, 4/255: {eps: 4/255}
  at, 6/255: {eps: 6/255}
  at, 10/255: {eps: 10/255}
  at, 12/255: {eps: 12/255}  # added by the plan's rule, since at+sd lay past the end of the curve
  at, 14/255: {eps: 14/255}  # and again
  at+awp: {method: at+awp}
  at+hat: {method: at+hat, hat_epochs: 50}
  a random half: {method: at+tart, tart_rule: random}
  TART reversed: {method: at+tart, tart_tangent: autoencoder, tart_rule: reverse}
  at+awp+sd: {method: at+awp+sd}
