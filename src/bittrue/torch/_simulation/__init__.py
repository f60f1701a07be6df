"""What a prepared module holds, and what runs in place of its calls."""
