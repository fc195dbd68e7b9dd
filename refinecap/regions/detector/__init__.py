"""Region features from a detectron2 C4 Faster R-CNN."""
