# SD's kind of recipe, on a network of the usual size. scale.yaml has the network and the length.
dataset: cifar10
eval_eps: 8/255
val_size: 2000
attacks: fast
eval_size: 2000
eval_batch_size: 1000
seeds: 0,1,2
preset: mini
batch_size: 128
lr: 0.2
weight_decay: 0.0005
eps_warmup: 0
shift: 4
methods:
  at: {seeds: "0,1,2,3,4"}
  at+sd: {method: at+sd, seeds: "0,1,2,3,4"}
  at+tart: {method: at+tart, tart_tangent: autoencoder, seeds: "0,1,2,3,4"}
  at, 4/255: {eps: 4/255}
  at, 6/255: {eps: 6/255}
  a random half: {method: at+tart, tart_rule: random}
  at+awp: {method: at+awp}
  at+hat: {method: at+hat}
