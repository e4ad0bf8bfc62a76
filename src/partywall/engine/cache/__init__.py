"""Where keys and values are kept between steps and between requests."""
