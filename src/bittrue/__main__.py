from bittrue._cli.main import command

command()
