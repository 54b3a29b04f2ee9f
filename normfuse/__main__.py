from normfuse.cli import main

main()
