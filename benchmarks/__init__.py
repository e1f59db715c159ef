"""`make bench`: whole-process times as ratios to `cp -r` plus `sync`, all within one run."""
