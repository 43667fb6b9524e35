#!/usr/bin/env bash
# Train and calibrate a shipped model. Run it again to resume.
#
#   scripts/recipes/ship.sh resnet18|dinov2-small DATA WORK
#
# DATA holds the six datasets below, each with train and valid classes.
set -euo pipefail
name=$1 data=$2 work=$3 here=$(dirname "$0")
seen=("$data"/{omniglot,quickdraw,vgg_flower,caltech101,plankton,cifar100})

case $name in
    resnet18) recipe=() tasks=120 ;; # the defaults
    dinov2-small) recipe=(--config "$here/dinov2-small.yaml") tasks=36 ;;
    *) echo "unknown model $name" >&2 && exit 2 ;;
esac
cnaps train "${recipe[@]}" --data "${seen[@]}" --out "$work/$name" --resume
# Training's tasks are small, and the temperature has to suit larger ones too.
cnaps train --model "$work/$name" --steps 0 --way 10 --shot 5 --query 4 --valid_tasks "$tasks" \
    --data "${seen[@]}" --out "$work/$name-calibrated" --resume
cp "$work/$name-calibrated/model.safetensors" "$here/../../cnaps/shipped/$name.safetensors"
