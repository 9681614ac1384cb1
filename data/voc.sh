#!/usr/bin/env bash
# Pascal VOC 2012, from download to train/ and val/.
set -euo pipefail
# shellcheck source=data/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

obtain "${VOC_URL:-http://host.robots.ox.ac.uk/pascal/VOC/voc2012}/VOCtrainval_11-May-2012.tar" VOCdevkit

sets=$source_dir/VOCdevkit/VOC2012/ImageSets/Main
build --list="$sets/train.txt" --val_list="$sets/val.txt"
