"""Images, audio and video: each module decodes one kind of file, and measures it from its header."""
