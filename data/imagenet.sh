#!/usr/bin/env bash
# ImageNet 2012, from the archive of its Kaggle challenge to train/ and val/.
set -euo pipefail
# shellcheck source=data/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

challenge=imagenet-object-localization-challenge
if [[ ! -d $source_dir/ILSVRC ]]; then
    [[ -f $source_dir/$challenge.zip ]] ||
        fail "accept ImageNet's terms on Kaggle, then run: kaggle competitions download -c $challenge -p $source_dir"
    unpack "$source_dir/$challenge.zip" ILSVRC
fi

# A row of the solution is `IMAGE,WNID x y x y WNID ...`; all boxes of an image have one class.
{
    echo image,label
    awk -F '[, ]' 'NR > 1 { print $1 ".JPEG," $2 }' "$source_dir/LOC_val_solution.csv"
} >"$source_dir/val_labels.csv"

images=$source_dir/ILSVRC/Data/CLS-LOC
build --images="$images/train" --val_list="$source_dir/val_labels.csv" --val_images="$images/val" \
    --dictionary="$source_dir/LOC_synset_mapping.txt" --single_label
