"""The passes of ONE's circle2circle: which rules each flag runs, and the rules that only they ask for."""
