# shellcheck shell=bash
# What the scripts in this folder share. Each is run as: SCRIPT SOURCE_DIR OUTPUT_DIR [flags of resnet data build]

fail() {
    echo "${0##*/}: $*" >&2
    exit 2
}

if [[ $# -lt 2 || $1 == -* ]]; then
    fail "give SOURCE_DIR OUTPUT_DIR [flags of resnet data build]; see data/README.md"
fi
source_dir=$1
output_dir=$2
build_flags=("${@:3}")
mkdir -p "$source_dir"

resnet=$(command -v resnet || echo "$(dirname "${BASH_SOURCE[0]}")/../.venv/bin/resnet")
[[ -x $resnet ]] || fail "found no resnet command; run scripts/setup.sh, or activate its environment"
read -ra launcher <<<"${LAUNCHER:-}"

resnet_data() {
    ${launcher[@]+"${launcher[@]}"} "$resnet" data "$@"
}

build() {
    resnet_data build "$@" --output="$output_dir" ${build_flags[@]+"${build_flags[@]}"}
}

# unpack ARCHIVE RESULT: give SOURCE_DIR the folder RESULT of the archive, whole or not at all.
unpack() {
    local scratch=$source_dir/.unpacking
    rm -rf "$scratch"
    mkdir "$scratch"
    case $1 in
        *.zip) python3 -m zipfile --extract "$1" "$scratch" ;;
        *) tar -xf "$1" -C "$scratch" ;;
    esac || fail "cannot unpack $1; delete it to download it again"
    [[ -d $scratch/$2 ]] || fail "$1 holds no $2; is it the right archive?"
    find "$scratch" -maxdepth 1 -type f -exec mv -t "$source_dir" {} +
    mv "$scratch/$2" "$source_dir/"
    rm -rf "$scratch"
}

# obtain URL RESULT: download the archive unless it is there, and unpack it unless RESULT is there.
obtain() {
    local archive=$source_dir/${1##*/}
    [[ -d $source_dir/$2 ]] && return
    if [[ ! -f $archive ]]; then
        curl --fail --location --retry 5 --continue-at - --output "$archive.partial" "$1" ||
            fail "cannot download $1; run this again, or put the file in $source_dir yourself"
        mv "$archive.partial" "$archive"
    fi
    unpack "$archive" "$2"
}
