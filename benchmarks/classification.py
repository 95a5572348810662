"""SVM classification accuracy on a cube with real noise, trained on 10% of its labels, as in the DIBD paper's Table 7.

python benchmarks/classification.py CUBE LABELS
"""

import argparse
from pathlib import Path

import numpy as np
import spectral
from common import print_table_header, print_table_row, read_cube
from scipy import ndimage
from sklearn.metrics import cohen_kappa_score
from sklearn.model_selection import StratifiedShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import hsiclean

SPLIT_COUNT = 5
TRAIN_FRACTION = 0.1


def denoise_with_mnf(cube: np.ndarray) -> np.ndarray:
    """Keep the minimum noise fraction (MNF) components of `cube` (bands, rows, cols) that have an SNR of at least 1."""
    image = cube.transpose(1, 2, 0)
    transform = spectral.mnf(spectral.calc_stats(image), spectral.noise_from_diffs(image))
    return np.real(transform.denoise(image, snr=1)).transpose(2, 0, 1)


def evaluate_classifier(cube: np.ndarray, label_map: np.ndarray) -> tuple[float, float]:
    """Return the overall accuracy in percent and Cohen's kappa, averaged over the splits. Label 0 is unlabeled."""
    labeled_mask = label_map > 0
    spectra = cube[:, labeled_mask].T
    labels = label_map[labeled_mask]
    splitter = StratifiedShuffleSplit(SPLIT_COUNT, train_size=TRAIN_FRACTION, random_state=0)
    scores = []
    for train_indices, test_indices in splitter.split(spectra, labels):
        classifier = make_pipeline(StandardScaler(), SVC(C=100)).fit(spectra[train_indices], labels[train_indices])
        predicted = classifier.predict(spectra[test_indices])
        expected = labels[test_indices]
        scores.append((100 * np.mean(predicted == expected), cohen_kappa_score(expected, predicted)))
    accuracy, kappa = np.mean(scores, 0)
    return float(accuracy), float(kappa)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cube", type=Path)
    parser.add_argument("labels", type=Path, help="raster of class labels, 0 for unlabeled pixels")
    args = parser.parse_args()
    cube = read_cube(args.cube)
    label_map = read_cube(args.labels)[0].astype(int)
    print_table_header(["cube", "overall accuracy, %", "kappa"])
    cubes_by_method = {
        "raw": cube,
        "hsiclean": hsiclean.denoise(cube),
        "MNF": denoise_with_mnf(cube),
        "3 x 3 blur": ndimage.uniform_filter(cube, (1, 3, 3)),
    }
    for method, processed_cube in cubes_by_method.items():
        print_table_row(method, *evaluate_classifier(processed_cube, label_map))


if __name__ == "__main__":
    main()
