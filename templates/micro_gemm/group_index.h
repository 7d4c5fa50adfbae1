// Where the parameters of a panel at k start, in each array of a GroupTile.
WOQ_INLINE int64_t group_index(const GroupTile& groups, int panel, int k) {
  return panel * groups.panel_stride + int64_t{k >> groups.shift} * groups.span_stride;
}
