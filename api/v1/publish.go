package v1

// WholeTarget is the index of a publication's only part when its files go directly into the target.
const WholeTarget = -1
