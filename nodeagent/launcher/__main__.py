from nodeagent.launcher.loop import main

main()
