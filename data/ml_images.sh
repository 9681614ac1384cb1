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
    downloaded=$source_dir/${split}_downloaded.txt
    mkdir -p "$lists"
    rm -f "$downloaded" # a launcher that loses a host may return 0, so only a new list proves success
    status=0
    resnet_data download --url_list="$source_dir/${split}_urls_from_openimages.txt" \
        --im_list="$downloaded" --save_dir="$source_dir/openimages" \
        --num_threads="${NUM_THREADS:-32}" --max_retryable="${MAX_RETRYABLE:-0.05}" \
        --max_rejects="${MAX_MISSING:-0.5}" || status=$?
    if ((status == 75)); then
        echo "${0##*/}: too many $split URLs are left to retry, so nothing was built; run this again later," \
            "perhaps with fewer NUM_THREADS, or set MAX_RETRYABLE=1 and MAX_MISSING=1 to build without them" >&2
    elif ((status == 2)) && [[ -f $downloaded ]]; then
        echo "${0##*/}: too many $split URLs are dead, so nothing was built; MAX_MISSING sets that limit" >&2
    fi
    ((status == 0)) || exit "$status"
    [[ -f $downloaded ]] || fail "the download ended early; run this again"
    sed 's|^|openimages/|' "$downloaded" >"$lists/openimages.txt"
    if [[ -d $source_dir/imagenet ]]; then
        sed '/./s|^|imagenet/|' "$source_dir/${split}_image_id_from_imagenet.txt" >"$lists/imagenet.txt"
    fi
done

build --label_offset=0 --list="$source_dir/lists/train" --val_list="$source_dir/lists/val" --images="$source_dir" \
    --dictionary="$source_dir/dictionary_and_semantic_hierarchy.txt"
