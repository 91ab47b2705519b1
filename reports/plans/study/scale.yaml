# How large each condition is. Any parameter of train may stand here, and wins over the condition's
# own file. For the papers' scale, put these lines in place of those below:
#
# resnet: {model: preactresnet18, epochs: 120, steps: 7}
# sgd: {model: wrn-34-10, epochs: 400, steps: 7, shift: 4, lr: 0.1, schedule: "0.15:0.1,0.225:0.01"}
# muon: {model: wrn-34-10, epochs: 100, steps: 7}
# subset: {model: wrn-32-10, epochs: 100, steps: 10, weight_decay: 0.0002, schedule: "0.6:0.1,0.9:0.01"}

resnet: {model: preactresnet18, epochs: 14, steps: 3}
sgd: {model: small, epochs: 8, steps: 3}
muon: {model: small, epochs: 7, steps: 1}
subset: {model: small, epochs: 30, steps: 3, train_size: 3000, val_size: 1000}
