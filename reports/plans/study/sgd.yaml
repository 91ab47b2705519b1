# SD's kind of recipe, with every row. scale.yaml has the network and the length.
dataset: cifar10
eval_eps: 8/255
val_size: 2000
attacks: fast
eval_size: 2000
seeds: 0,1,2
preset: mini
batch_size: 128
lr: 0.05
weight_decay: 0.0005
eps_warmup: 0
shift: 2
methods:
  at: {seeds: "0,1,2,3,4"}
  at+sd: {method: at+sd, seeds: "0,1,2,3,4"}
  at+tart: {method: at+tart, tart_tangent: autoencoder, seeds: "0,1,2,3,4"}
  at, 4/255: {eps: 4/255}
  at, 6/255: {eps: 6/255}
  at, 10/255: {eps: 10/255}
  at+awp: {method: at+awp}
  at+hat: {method: at+hat}
  a random half: {method: at+tart, tart_rule: random}
  TART reversed: {method: at+tart, tart_tangent: autoencoder, tart_rule: reverse}
  at+awp+sd: {method: at+awp+sd}
  trades: {method: trades}
  trades+sd: {method: trades+sd}
  SD's loss alone: {method: at+sd, sd_attack: false}
  SD's attack alone: {method: at+sd, sd_lambda: 0}
  SD calibrated: {method: at+sd, sd_d: auto, sd_k: auto}
  SD as mcr2: {method: at+sd, sd_form: mcr2}
  SD as gram: {method: at+sd, sd_form: gram}
  SD as rate: {method: at+sd, sd_form: rate}
  trades, SD's loss alone: {method: trades+sd, sd_attack: false}
