# For megatron-ext ptune. Pass --load, --save, --train-file and --valid-file, with labels 0 and 1.
task: ptune
classifier:
  classes: [negative, positive]
  template: "[PROMPT][PROMPT][PROMPT]{text}[PROMPT][PROMPT][PROMPT]"
  sample_sentences:
    - a warm , funny and engaging film
    - two hours that i will never get back
training:
  train_epochs: 1
  micro_batch_size: 16
  lr: 1e-3
