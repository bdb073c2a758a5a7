"""The stride and γ selector, and HAL, which learns to predict flow features from RGB (Wang and Koniusz, 2024)."""
