"""GPU activity through CUPTI. The calls into it are in _native/cupti/."""
