#!/usr/bin/env bash
# Tencent ML-Images, from its published lists to train/ and val/.
set -euo pipefail
# shellcheck source=data/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

needed=(dictionary_and_semantic_hierarchy.txt {train,val}_urls_from_openimages.txt)
if [[ -d $source_dir/imagenet ]]; then
    needed+=({train,val}_image_id_from_imagenet.txt)
else
    echo "There is no $source_dir/imagenet: building only the part that comes from Open Images." >&2
fi
for name in "${needed[@]}"; do
    [[ -f $source_dir/$name ]] || fail "put $name in $source_dir; github.com/Tencent/tencent-ml-images links to it"
done

for split in train val; do
    lists=$source_dir/lists/$split
    mkdir -p "$lists"
    resnet_data download --url_list="$source_dir/${split}_urls_from_openimages.txt" \
        --im_list="$source_dir/${split}_downloaded.txt" --save_dir="$source_dir/openimages" \
        --num_threads="${NUM_THREADS:-32}"
    sed 's|^|openimages/|' "$source_dir/${split}_downloaded.txt" >"$lists/openimages.txt"
    if [[ -d $source_dir/imagenet ]]; then
        sed '/./s|^|imagenet/|' "$source_dir/${split}_image_id_from_imagenet.txt" >"$lists/imagenet.txt"
    fi
done

build --list="$source_dir/lists/train" --val_list="$source_dir/lists/val" --images="$source_dir" \
    --dictionary="$source_dir/dictionary_and_semantic_hierarchy.txt"
