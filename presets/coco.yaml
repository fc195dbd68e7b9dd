# The paper's setting: COCO's Karpathy split and the Visual Genome ResNet-101. See docs/paper.md.
# docs/parameters.md explains every key.
seed: 0 # for weight initialisation, batch order and sampling

data:
  root: datasets/coco/dataset_coco.json # a directory or an annotation file; null generates the demo
  images: null # the image directory, if it is not at or under data.root
  image_column: null # for a table with ambiguous columns
  caption_columns: null
  val_share: 0.1 # fraction of images, if the dataset has no such split
  test_share: 0.1
  seed: 0 # for generated splits and demo scenes
  demo_scenes: 1000

extract:
  source: detector # detector, grid or file
  regions: 50 # M, the maximum per image
  weights: weights/faster_rcnn_from_caffe_attr_original.pkl # detector: a zoo name, a huggingface.co name or a file
  config: visual-genome # detector: visual-genome, a zoo name or a file
  min_regions: 10 # detector
  min_confidence: 0.2 # detector
  backbone: vit_small_patch14_dinov2.lvd142m # grid: a timm model
  image_size: 224 # grid
  file: null # file: the features to import

text:
  pipeline: en_core_web_sm # the spaCy pipeline for the captions' language
  min_count: 5 # less frequent words map to <unk>
  max_words: 20 # null fits the training captions
  concepts: 1000 # K

model:
  refine: true # false is the paper's ablation
  encoder: transformer # or NAME, for extensions/NAME.py
  decoder: transformer # or NAME
  head: paper # evidence, paper or NAME
  encoder_options: {} # keywords for an extension's class
  decoder_options: {}
  head_options: {}
  width: 512
  heads: 8
  feedforward: 2048
  encoder_layers: 3
  decoder_layers: 3
  dropout: 0.1
  feature_dropout: 0.0

xe:
  start_from: null # a model file to fine-tune
  tag_epochs: 0
  epochs: 25
  batch: 50 # images, each with all its captions
  lr: 0.00044
  warmup: 2000 # steps
  schedule: inverse_sqrt # cosine or inverse_sqrt
  weight_decay: 0.0

scst:
  epochs: 25
  batch: 50
  lr: 5.0e-6
  baseline: batch_mean # leave_one_out, batch_mean or greedy
  samples: 5
  rewards: # weights of CIDEr-D, BLEU-4, ROUGE-L or an extension
    CIDEr-D: 1.0
  reward_end_token: true
  averaging: 0.0 # EMA decay of the weights; 0 disables it

validation: # after each epoch; selects the checkpoint with the best CIDEr-D
  beam: 5
  length_penalty: 0.0
  patience: 5 # early stopping, in epochs
  min_steps: 1 # an epoch repeats the data until it has this many steps

decode:
  beam: 5
  length_penalty: 0.0

score:
  meteor: true # requires Java
  spice: false
  instances: null # COCO instance annotations, for CHAIR

runtime: # changing these invalidates no stage
  device: auto # auto, cpu or cuda
  gpus: 1 # on this machine
  precision: auto # auto (bfloat16 if the device supports it) or fp32
  optimize: true # false runs the model exactly as written, for debugging
  workers: 4 # threads that read images and features
  images_at_once: null # extraction and decoding batch size; null is automatic
  save_seconds: 120 # training checkpoint interval
