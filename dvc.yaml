# Each stage lists the code that it imports and the parameters that it reads, and no more;
# tests/pipeline checks both. No stage lists `runtime`, which changes only the speed.
stages:
  prepare:
    desc: List the images and captions, and hash the user's files.
    cmd: python -m stages.prepare
    # DVC never sees the dataset itself. This stage always runs, so it need not list the library,
    # and a later stage reruns only where what it wrote has changed.
    always_changed: true
    deps:
      - stages/prepare.py
    params:
      - data
      - extract.source
      - extract.weights
      - extract.config
      - extract.file
      - text.pipeline
      - model.refine
      - model.encoder
      - model.decoder
      - model.head
      - xe.start_from
      - scst.rewards
      - score
    outs:
      - data/manifest/images.json
      - data/manifest/captions.json
      - data/manifest/fingerprints.json
      - data/manifest/leakage.json
      - data/inputs/extract.json
      - data/inputs/xe.json
      - data/inputs/scst.json
      - data/inputs/score.json

  extract:
    desc: Find each image's regions.
    cmd: python -m stages.extract
    deps:
      # It stands for the `data` section, so that moving a dataset extracts nothing.
      - data/manifest/images.json
      - data/inputs/extract.json
      - stages/extract.py
      - stages/paths.py
      - refinecap/regions
      - refinecap/datasets/demo/cache.py
      - refinecap/datasets/image_directory.py
      - refinecap/datasets/image_ids.py
      - refinecap/datasets/image_metadata.py
      - refinecap/datasets/images.py
      - refinecap/datasets/intensities.py
      - refinecap/datasets/manifest.py
      - refinecap/console.py
      - refinecap/digests.py
      - refinecap/errors.py
      - refinecap/files.py
      - refinecap/formats.py
      - refinecap/hardware.py
      - refinecap/parallel.py
      - refinecap/params.py
      - refinecap/scratch.py
    params:
      - extract
    outs:
      - data/features.h5

  vocab:
    desc: Choose the words and concepts, and encode the captions.
    cmd: python -m stages.vocab
    deps:
      - data/manifest/captions.json
      - stages/vocab.py
      - stages/paths.py
      - refinecap/text
      - refinecap/datasets/manifest.py
      - refinecap/datasets/markers.py
      - refinecap/metrics/names.py
      - refinecap/metrics/tokenizers/character_classes.py
      - refinecap/metrics/tokenizers/english_words.py
      - refinecap/metrics/tokenizers/language.py
      - refinecap/metrics/tokenizers/ptb.py
      - refinecap/metrics/tokenizers/ptb_rules.py
      - refinecap/metrics/tokenizers/scripts.py
      - refinecap/metrics/tokenizers/selection.py
      - refinecap/console.py
      - refinecap/errors.py
      - refinecap/files.py
      - refinecap/formats.py
      - refinecap/params.py
    params:
      - text.pipeline
      - text.min_count
      - text.concepts
    outs:
      - data/text/vocabulary.json
      - data/text/corpus.safetensors

  xe:
    desc: Train by cross-entropy.
    cmd: python -m stages.xe
    deps:
      - data/features.h5
      - data/manifest/captions.json
      - data/text/corpus.safetensors
      - data/manifest/fingerprints.json
      - data/text/vocabulary.json
      - data/inputs/xe.json
      - stages/xe.py
      - stages/paths.py
      - stages/training.py
      - refinecap/decoding
      - refinecap/engine
      - refinecap/model
      - refinecap/datasets/fingerprints.py
      - refinecap/datasets/manifest.py
      - refinecap/datasets/markers.py
      - refinecap/metrics/bleu.py
      - refinecap/metrics/cider.py
      - refinecap/metrics/names.py
      - refinecap/metrics/rouge.py
      - refinecap/metrics/scorer.py
      - refinecap/metrics/statistics/ngrams.py
      - refinecap/metrics/statistics/scores.py
      - refinecap/metrics/tokenizers/character_classes.py
      - refinecap/metrics/tokenizers/english_words.py
      - refinecap/metrics/tokenizers/language.py
      - refinecap/metrics/tokenizers/ptb.py
      - refinecap/metrics/tokenizers/ptb_rules.py
      - refinecap/metrics/tokenizers/scripts.py
      - refinecap/metrics/tokenizers/selection.py
      - refinecap/regions/store.py
      - refinecap/text/corpus.py
      - refinecap/text/length.py
      - refinecap/text/vocabulary.py
      - refinecap/training/batches.py
      - refinecap/training/calibration.py
      - refinecap/training/context.py
      - refinecap/training/initialization.py
      - refinecap/training/interrupts.py
      - refinecap/training/loop.py
      - refinecap/training/objectives.py
      - refinecap/training/parity.py
      - refinecap/training/trainer.py
      - refinecap/training/validation.py
      - refinecap/training/xe.py
      - refinecap/console.py
      - refinecap/digests.py
      - refinecap/errors.py
      - refinecap/extensions.py
      - refinecap/files.py
      - refinecap/formats.py
      - refinecap/hardware.py
      - refinecap/parallel.py
      - refinecap/params.py
      - refinecap/predictions.py
      - refinecap/scratch.py
    params:
      - seed
      - text.max_words
      - model
      - xe
      - validation
    outs:
      - data/models/xe.safetensors
    plots:
      - metrics/xe_curve.csv:
          cache: false
          title: Training loss
          template: curve
          x: epoch
          y: loss

  scst:
    desc: Train further, with CIDEr-D as the reward.
    cmd: python -m stages.scst
    deps:
      - data/features.h5
      - data/manifest/captions.json
      - data/text/corpus.safetensors
      - data/models/xe.safetensors
      - data/inputs/scst.json
      - stages/scst.py
      - stages/paths.py
      - stages/training.py
      - refinecap/decoding
      - refinecap/engine
      - refinecap/model
      - refinecap/datasets/manifest.py
      - refinecap/datasets/markers.py
      - refinecap/metrics/bleu.py
      - refinecap/metrics/cider.py
      - refinecap/metrics/names.py
      - refinecap/metrics/rouge.py
      - refinecap/metrics/scorer.py
      - refinecap/metrics/statistics/ngrams.py
      - refinecap/metrics/statistics/scores.py
      - refinecap/metrics/tokenizers/character_classes.py
      - refinecap/metrics/tokenizers/english_words.py
      - refinecap/metrics/tokenizers/language.py
      - refinecap/metrics/tokenizers/ptb.py
      - refinecap/metrics/tokenizers/ptb_rules.py
      - refinecap/metrics/tokenizers/scripts.py
      - refinecap/metrics/tokenizers/selection.py
      - refinecap/regions/store.py
      - refinecap/text/corpus.py
      - refinecap/text/length.py
      - refinecap/text/vocabulary.py
      - refinecap/training/batches.py
      - refinecap/training/calibration.py
      - refinecap/training/context.py
      - refinecap/training/interrupts.py
      - refinecap/training/loop.py
      - refinecap/training/objectives.py
      - refinecap/training/parity.py
      - refinecap/training/rewards.py
      - refinecap/training/scst.py
      - refinecap/training/trainer.py
      - refinecap/training/validation.py
      - refinecap/console.py
      - refinecap/digests.py
      - refinecap/errors.py
      - refinecap/extensions.py
      - refinecap/files.py
      - refinecap/formats.py
      - refinecap/hardware.py
      - refinecap/parallel.py
      - refinecap/params.py
      - refinecap/predictions.py
      - refinecap/scratch.py
    params:
      - seed
      - scst
      - validation
    outs:
      - data/models/scst.safetensors
    plots:
      - metrics/scst_curve.csv:
          cache: false
          title: SCST reward
          template: curve
          x: epoch
          y: reward

  decode:
    desc: Caption the validation and test images with both models.
    cmd: python -m stages.decode
    deps:
      - data/features.h5
      - data/text/corpus.safetensors
      - data/models/xe.safetensors
      - data/models/scst.safetensors
      - stages/decode.py
      - stages/paths.py
      - refinecap/decoding
      - refinecap/engine
      - refinecap/model
      - refinecap/datasets/manifest.py
      - refinecap/metrics/tokenizers/character_classes.py
      - refinecap/metrics/tokenizers/ptb.py
      - refinecap/metrics/tokenizers/ptb_rules.py
      - refinecap/metrics/tokenizers/scripts.py
      - refinecap/regions/store.py
      - refinecap/text/corpus.py
      - refinecap/text/length.py
      - refinecap/text/vocabulary.py
      - refinecap/console.py
      - refinecap/digests.py
      - refinecap/errors.py
      - refinecap/extensions.py
      - refinecap/files.py
      - refinecap/formats.py
      - refinecap/hardware.py
      - refinecap/parallel.py
      - refinecap/params.py
      - refinecap/predictions.py
      - refinecap/scratch.py
    params:
      - decode
    outs:
      - data/captions
      - data/predictions

  score:
    desc: Score the captions against the raw references.
    cmd: python -m stages.score
    deps:
      - data/captions
      - data/predictions
      - data/manifest/captions.json
      - data/text/corpus.safetensors
      - data/inputs/score.json
      - stages/score.py
      - stages/paths.py
      - refinecap/datasets
      - refinecap/metrics
      - refinecap/text/corpus.py
      - refinecap/text/vocabulary.py
      - refinecap/console.py
      - refinecap/digests.py
      - refinecap/errors.py
      - refinecap/files.py
      - refinecap/formats.py
      - refinecap/parallel.py
      - refinecap/params.py
      - refinecap/predictions.py
    params:
      - score
    metrics:
      - metrics/xe_val.json:
          cache: false
      - metrics/xe_test.json:
          cache: false
      - metrics/scst_val.json:
          cache: false
      - metrics/scst_test.json:
          cache: false
    # Not drawn. Under `metrics` it would flood `dvc metrics diff`, and under `outs` an uncached
    # file turns off the stage's run cache.
    plots:
      - metrics/diagnostics.json:
          cache: false

  report:
    desc: Write one page with the scores, the curves and a gallery.
    cmd: python -m stages.report
    deps:
      - data/captions
      - data/predictions
      - data/features.h5
      - data/manifest/images.json
      - data/manifest/captions.json
      - data/manifest/leakage.json
      - data/text/corpus.safetensors
      - metrics/xe_val.json
      - metrics/xe_test.json
      - metrics/scst_val.json
      - metrics/scst_test.json
      - metrics/diagnostics.json
      - metrics/xe_curve.csv
      - metrics/scst_curve.csv
      - stages/report.py
      - stages/paths.py
      - refinecap/metrics
      - refinecap/report
      - refinecap/datasets/demo/cache.py
      - refinecap/datasets/duplicates.py
      - refinecap/datasets/fingerprints.py
      - refinecap/datasets/image_directory.py
      - refinecap/datasets/image_ids.py
      - refinecap/datasets/image_metadata.py
      - refinecap/datasets/images.py
      - refinecap/datasets/intensities.py
      - refinecap/datasets/leakage.py
      - refinecap/datasets/manifest.py
      - refinecap/datasets/markers.py
      - refinecap/datasets/perceptual_hashes.py
      - refinecap/datasets/problems.py
      - refinecap/datasets/readers/annotations.py
      - refinecap/regions/store.py
      - refinecap/text/corpus.py
      - refinecap/text/vocabulary.py
      - refinecap/console.py
      - refinecap/digests.py
      - refinecap/errors.py
      - refinecap/files.py
      - refinecap/formats.py
      - refinecap/parallel.py
      - refinecap/params.py
      - refinecap/predictions.py
    outs:
      - data/report/index.html

plots:
  - Validation CIDEr-D:
      template: curve
      x: epoch
      y: { metrics/xe_curve.csv: CIDEr-D, metrics/scst_curve.csv: CIDEr-D }
  - Validation BLEU-1:
      template: curve
      x: epoch
      y: { metrics/xe_curve.csv: BLEU-1, metrics/scst_curve.csv: BLEU-1 }
  - Validation BLEU-4:
      template: curve
      x: epoch
      y: { metrics/xe_curve.csv: BLEU-4, metrics/scst_curve.csv: BLEU-4 }
  - Validation loss:
      template: curve
      x: epoch
      y: { metrics/xe_curve.csv: val_loss, metrics/scst_curve.csv: val_loss }
  - SCST reward and baseline:
      template: curve
      x: epoch
      y: { metrics/scst_curve.csv: [reward, baseline] }
      y_label: CIDEr-D
