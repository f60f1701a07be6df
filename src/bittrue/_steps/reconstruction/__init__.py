"""The step that trains each block: BRECQ, with AdaRound and QDrop."""
