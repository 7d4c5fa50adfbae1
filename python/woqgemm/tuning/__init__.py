"""What is behind `woqgemm tune` and `woqgemm explain`. It is no public API: the commands are."""
