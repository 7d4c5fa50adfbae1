// Where the parameters of block `block` of panel `panel` start, in each array of a GroupTile.
WOQ_INLINE int64_t group_index(const GroupTile& groups, int panel, int block) {
  return panel * groups.panel_stride + int64_t{block >> groups.shift} * groups.span_stride;
}
