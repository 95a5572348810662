#!/bin/sh
# Retrains the bundled models into runs/. Run it in a directory whose data/ has the files that docs/training.md lists.
# Usage: recipe.sh [dibd-fast] [dibd-paper] [cdl]. The default is all three. dibd-paper requires a GPU.
set -eu

train_network() {
    hsiclean train data/train data/pairs/train "$@" --resume \
        --spectra data/spectra/earthlib.hdr --spectra data/spectra/usgs_splib07.hdr \
        --validation data/train/abu_airport_2.tif --validation data/train/cave_balloons_crop.tif \
        --validation data/train/pavia_u_50.tif \
        --credit "NASA/JPL AVIRIS; crops by Kang et al. 2017 (ABU), Dobigeon and Thouvenin, Yuan Zhou, GatorSense and GFZ" \
        --credit "ROSIS Pavia scenes: Prof. P. Gamba, University of Pavia, and DLR" \
        --credit "NEON (National Ecological Observatory Network), Battelle/NSF" \
        --credit "Samson: Oregon State University and Florida Environmental Research Institute; crop by Feiyun Zhu" \
        --credit "CAVE multispectral images: Yasuma, Mitsunaga, Iso and Nayar, Columbia University" \
        --credit "EPFL IVRL RGB-NIR Scene Dataset: Brown and Susstrunk, CVPR 2011" \
        --credit "USDA NAIP; crops by Ventura et al. 2024, CC BY 4.0" \
        --credit "USGS Spectral Library version 7: Kokaly et al. 2017" \
        --credit "earthlib spectral library: C. Anderson"
}

for model in ${*:-dibd-fast dibd-paper cdl}; do
    case "$model" in
    dibd-fast)
        train_network --out runs/first --steps 34000 --threads 1
        train_network --out runs/second --init runs/first --steps 43000 --learning-rate 0.0015 --seed 1 --threads 1
        train_network --out runs/third --init runs/second --steps 63000 --learning-rate 0.0015 --seed 2 --threads 1
        train_network --out runs/dibd-fast --init runs/third --steps 34000 --learning-rate 0.0006 --seed 3 --threads 1
        python "$(dirname "$0")/mark_dead_blocks.py" runs/dibd-fast data/train data/pairs/train
        ;;
    dibd-paper)
        train_network --out runs/dibd-paper --preset dibd-paper --minutes 14 --device cuda --threads 16
        ;;
    cdl)
        hsiclean train data/pairs/train --method cdl --out runs/cdl --steps 100 \
            --credit "EPFL IVRL RGB-NIR Scene Dataset (Brown and Susstrunk, CVPR 2011)" \
            --credit "USDA NAIP; crops by Ventura et al. 2024 (Int. J. Appl. Earth Obs. Geoinf. 130, 103848), CC BY 4.0"
        ;;
    *)
        echo "unknown model: $model" >&2
        exit 2
        ;;
    esac
done
