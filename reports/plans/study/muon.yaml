# Our quickest recipe: Muon, an average of the weights, and no shifts. scale.yaml has the rest.
dataset: cifar10
eval_eps: 8/255
val_size: 2000
attacks: fast
eval_size: 2000
seeds: 0,1,2
preset: quick
lr: 0.4
methods:
  at: {seeds: "0,1,2,3,4"}
  at+sd: {method: at+sd, seeds: "0,1,2,3,4"}
  at, 6/255: {eps: 6/255}
  at, 10/255: {eps: 10/255}
  at+awp: {method: at+awp}
  at+awp+sd: {method: at+awp+sd}
