"""The standard metrics, which carry no guarantee: plain TAR, EER, minDCF, Rank-1, mAP, and trial lists."""
