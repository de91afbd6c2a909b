"""What a training run is: its settings, its recipe and its folder."""
