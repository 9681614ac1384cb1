#!/usr/bin/env bash
# COCO 2017, from download to train/ and val/.
set -euo pipefail
# shellcheck source=data/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

url=${COCO_URL:-http://images.cocodataset.org}
obtain "$url/annotations/annotations_trainval2017.zip" annotations
obtain "$url/zips/val2017.zip" val2017
obtain "$url/zips/train2017.zip" train2017

build --list="$source_dir/annotations/instances_train2017.json" --images="$source_dir/train2017" \
    --val_list="$source_dir/annotations/instances_val2017.json" --val_images="$source_dir/val2017"
